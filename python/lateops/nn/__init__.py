"""The ops as layers, and the models built from them."""

from lateops.nn.knrm import KNRM, ConvKNRM, KernelPooling
from lateops.nn.maxsim import MaxSim, SignedMaxSim, SignHead
from lateops.nn.projection import Projection

__all__ = ["KNRM", "ConvKNRM", "KernelPooling", "MaxSim", "Projection", "SignHead", "SignedMaxSim"]
