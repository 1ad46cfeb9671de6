import torch


class Optimizer:
    pass


class SGD(Optimizer, torch.optim.SGD):
    def __init__(
        self,
        params,
        lr,
        momentum=None,
        dampening=None,
        weight_decay=None,
        nesterov=None,
        *,
        loss_scaling=None,
        velocity_scaling=None,
        use_combined_accum=None,
        accum_type=None,
        velocity_accum_type=None,
        max_grad_norm=None,
    ):
        super().__init__(
            params, lr, momentum or 0.0, dampening or 0.0, weight_decay or 0.0, bool(nesterov)
        )
