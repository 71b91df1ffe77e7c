"""Which failures cost a run one lever, and which must end it."""

from compressnas.errors import CompressnasError, ModelRefused, is_out_of_memory


def may_be_a_levers_fault(error: Exception) -> bool:
    """False where the machine, the target or the user's files failed, which doing without a lever would only hide."""
    if is_out_of_memory(error):
        return False
    return isinstance(error, ModelRefused) or not isinstance(error, CompressnasError | OSError)
