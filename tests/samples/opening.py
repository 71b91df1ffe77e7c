"""What the tests of samples share."""

import numpy as np

from compressnas.graph.interface import Input, Interface
from compressnas.samples.catalogue import open_source
from compressnas.samples.dataset import Samples
from compressnas.samples.preprocess import parse_preprocess


def face(*dims, dtype=np.float32):
    return Interface((Input("x", np.dtype(dtype), (None, *dims), 0),), ("y",), {})


def opened(data, interface, preprocess=None, **options):
    return Samples(open_source(data, interface, preprocess and parse_preprocess(preprocess), **options), interface)


def everything(samples):
    return next(samples.batches(range(len(samples)), len(samples)))
