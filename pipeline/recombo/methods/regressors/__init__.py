"""The registry of methods that predict an outcome from the factors.

To add one, write a `RegressionMethod` subclass in a file of its own, and list it in `REGRESSORS`.
"""

from recombo.methods.regressors.additive import Additive
from recombo.methods.regressors.base import RegressionMethod
from recombo.methods.regressors.estimator import RegressorPlugin
from recombo.methods.regressors.gaussian_process import ProductKernelProcess
from recombo.methods.regressors.network import Network
from recombo.methods.regressors.trees import Boosting, Forest

# Every stored model holds this one, for its intervals and its suggestions.
GAUSSIAN_PROCESS = "gaussian_process"
REGRESSORS: dict[str, RegressionMethod] = {
    GAUSSIAN_PROCESS: ProductKernelProcess(),
    "network": Network(),
    "forest": Forest(),
    "boosting": Boosting(),
    "additive": Additive(),
}


def get_regressor(name: str) -> RegressionMethod:
    """A registered method, or the user's scikit-learn regressor at `module:name`."""
    return RegressorPlugin(name) if ":" in name else REGRESSORS[name]
