"""The one exception that recombo raises on purpose."""


class RecomboError(Exception):
    """A mistake that the user can mend. The message names the cause and the mend."""
