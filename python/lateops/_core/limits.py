"""The sizes and constants that Python and every kernel agree on."""

MAX_DIM = 4096
MAX_LENGTH = 65535  # winners are 16-bit, and their last value means "none"
MAX_KERNELS = 64
THRESHOLDS = 8  # for each query token, in the fold that counts similarities above them
NORM_FLOOR = 1e-12  # a shorter row is divided by this instead of its norm, and gets no gradient
