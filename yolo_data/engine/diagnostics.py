"""What a loader says of its own work."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.devices.choice import Fallback
from yolo_data.devices.trials import Agreement
from yolo_data.engine.schedule import decoding_lead
from yolo_data.engine.stages import Stages


@dataclass(frozen=True)
class Diagnostics:
    """Which path a Loader takes, and where its threads have spent their time so far."""

    renderer: str
    decoder: str  # With a GPU decoder, the host still takes the files that it cannot.
    renderer_obstacle: Fallback | None  # Why the CPU draws for a GPU, with a `reason` and `remedy`.
    decoder_obstacle: Fallback | None  # Why the host decodes for the GPU's renderer.
    stage_seconds: dict[str, float]  # For plan, read, decode and render, summed over the threads.
    gpu_decoded_share: float
    batches_ahead: int  # The most batches whose images are decoded before they are asked for.
    trials: tuple[Agreement, ...]  # How a GPU's pixels compared with the CPU's at the start.

    @classmethod
    def of(cls, stages: Stages, threads: int) -> Diagnostics:
        return cls(
            renderer=stages.builder.renderer.name,
            decoder=(stages.gpu_decoder or stages.decoder).name,
            renderer_obstacle=stages.render_fallback,
            decoder_obstacle=stages.decode_fallback,
            stage_seconds=dict(stages.clock.seconds),
            gpu_decoded_share=stages.clock.gpu_decoded_share,
            batches_ahead=decoding_lead(stages, threads),
            trials=stages.trials,
        )
