"""The errors that a user can put right; commands print them without a traceback."""


class KitError(Exception):
    """Bad input or settings. The message names the value and the rule."""


class RefusedImage(KitError):
    """A file that cannot be read as a film. The message is the cause."""


class SkippedImage(KitError):
    """A sound file of a kind that archives hold besides frontal films."""
