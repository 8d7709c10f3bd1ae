"""One recipe for all of an operator's versions and dtypes, and a file for each family."""

from . import attention as attention
from . import casts as casts
from . import containers as containers
from . import control as control
from . import elementwise as elementwise
from . import estimators as estimators
from . import features as features
from . import indexing as indexing
from . import linear as linear
from . import normalization as normalization
from . import quantization as quantization
from . import random as random
from . import recurrent as recurrent
from . import reductions as reductions
from . import sampling as sampling
from . import shapes as shapes
from . import signal as signal
from . import text as text
from . import training as training
from . import windows as windows
