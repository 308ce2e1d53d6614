"""Every built-in drafter, head architecture and verification rule, by the name that users give.

To add one, write its class and add a line here. A class is imported when it is first used, so that the command line
can list the names without importing torch.
"""

from pkgutil import resolve_name
from typing import Any

# Subclasses of engine.drafter.BaseDrafter. A trained head is a drafter too: see HEADS.
DRAFTERS = {
    "draft": "mtpsim.drafters.draft_model:DraftModelDrafter",
    "draft-int8": "mtpsim.drafters.draft_model:Int8ModelDrafter",
    "lookup": "mtpsim.drafters.lookup:LookupDrafter",
    "suffix": "mtpsim.drafters.suffix:SuffixDrafter",
}

# Subclasses of heads.base.Head
HEADS = {
    "mtp": "mtpsim.heads.mtp.model:MtpHead",
    "eagle": "mtpsim.heads.mtp.model:MtpHead",
    "eagle3": "mtpsim.heads.eagle.eagle3:Eagle3Head",
    "dspark": "mtpsim.heads.dflash.dspark:DSparkHead",
    "medusa": "mtpsim.heads.medusa.model:MedusaHead",
}

# Subclasses of heads.formats.base.Loader, by the name that heads/formats/detection.py gives a head's files
FORMATS = {
    "eagle3": "mtpsim.heads.formats.eagle3:Eagle3Loader",
    "eagle": "mtpsim.heads.formats.eagle:EagleLoader",
    "dflash": "mtpsim.heads.formats.dflash:DFlashLoader",
    "assistant": "mtpsim.heads.formats.assistant:AssistantLoader",
}

# Subclasses of engine.verifier.Verifier
VERIFIERS = {
    "token": "mtpsim.engine.token_verifier:TokenVerifier",
    "block": "mtpsim.engine.block_verifier:BlockVerifier",
}

# Subclasses of engine.lossy_rules.BuiltInRule
LOSSY_RULES = {
    "relaxed": "mtpsim.engine.lossy_rules:Relaxed",
    "threshold": "mtpsim.engine.lossy_rules:Threshold",
    "fly": "mtpsim.engine.lossy_rules:Fly",
}


def load(registry: dict[str, str], name: str) -> Any:
    return resolve_name(registry[name])
