from enum import IntEnum


class Error(Exception):
    pass


class DataLoaderMode(IntEnum):
    Sync = 0
    Async = 1
    AsyncRebatched = 2


class SharingStrategy(IntEnum):
    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class OutputMode(IntEnum):
    Final = 0
    All = 2
    Sum = 3
    Default = 4


class AutoStage(IntEnum):
    SameAsIpu = 0
    AutoIncrement = 1
