class K3Error(RuntimeError):
    """Something that the user can mend. The message names the cause and the remedy."""


class RequestError(K3Error, ValueError):
    """One request is at fault. Both hosts answer a `ValueError` with status 400, and go on."""
