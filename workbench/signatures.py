"""The signature of a user's function, whose annotations may name what only a type checker has imported."""

import inspect
import sys
from functools import partial

if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:  # as on CUDA images, where annotations are evaluated at the definition
    signature_of = partial(inspect.signature)
