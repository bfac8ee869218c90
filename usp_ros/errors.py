"""Failures that a user can act on. Commands print them as one message, without a traceback."""


class UspError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class SettingError(UspError):
    """An unknown setting, or a value outside its range."""


class ModelError(UspError):
    """A checkpoint or a device that cannot be used."""


class DataError(UspError):
    """A dataset, bag or result file that cannot be read or written."""


class FrameError(DataError):
    """One image that cannot be decoded; the next may be fine."""


class StateError(UspError):
    """A saved state that cannot be written or is refused."""
