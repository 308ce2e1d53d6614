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
}

# Subclasses of heads.base.Head
HEADS = {
    "mtp": "mtpsim.heads.transformer.model:TransformerHead",
    "eagle": "mtpsim.heads.transformer.model:TransformerHead",
    "eagle3": "mtpsim.heads.eagle3.model:Eagle3Head",
    "medusa": "mtpsim.heads.medusa.model:MedusaHead",
}

# Subclasses of heads.published.base.Speculator, by the name that heads/published/formats.py gives a head's files
FORMATS = {
    "eagle3": "mtpsim.heads.published.eagle3:Eagle3",
    "eagle": "mtpsim.heads.published.eagle:Eagle",
    "dflash": "mtpsim.heads.published.dflash:DFlash",
    "assistant": "mtpsim.heads.published.gemma_assistant:GemmaAssistant",
}

# Subclasses of engine.verifier.Verifier
VERIFIERS = {
    "token": "mtpsim.engine.token_verifier:TokenVerifier",
    "block": "mtpsim.engine.block_verifier:BlockVerifier",
}


def load(registry: dict[str, str], name: str) -> Any:
    return resolve_name(registry[name])
