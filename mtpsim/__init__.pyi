# The public API. __init__.py reads this list, and loads each name on first use.

from .api.bench import bench as bench
from .api.cache import manage_cache as manage_cache
from .api.check import check as check
from .api.decoding import compare as compare
from .api.decoding import generate as generate
from .api.decoding import sweep as sweep
from .api.export import export as export
from .api.import_log import import_log as import_log
from .api.measure import measure as measure
from .api.project import project as project
from .api.report import plot as plot
from .api.report import write_report as write_report
from .api.score import score as score
from .api.theory import theory as theory
from .api.train import train as train
from .engine.drafter import Context as Context
from .engine.drafter import Drafter as Drafter
from .engine.drafter import Needs as Needs
from .engine.lossy import DraftChain as DraftChain
from .engine.lossy import Rule as Rule
from .engine.sampling import Draft as Draft
from .engine.sampling import Sampler as Sampler
from .errors import MtpsimError as MtpsimError
from .heads.base import Head as Head
from .heads.base import Step as Step
from .prompts.prompt import Prompt as Prompt
from .results.records import Output as Output
from .results.records import Round as Round
from .results.run import Run as Run
from .results.run import load_run as load_run
from .rl.callback import AcceptanceCallback as AcceptanceCallback
from .targets.model import Model as Model

__version__: str
