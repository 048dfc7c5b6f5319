class K3Error(RuntimeError):
    """Something that the user can mend. The message names the cause and the remedy."""
