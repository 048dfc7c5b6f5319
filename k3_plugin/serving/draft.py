"""Finds a DSpark draft at start-up, and refuses one that cannot serve beside our model."""

from k3_plugin.checkpoint.draft import check_draft_weights
from k3_plugin.checkpoint.folder import locate, read_json
from k3_plugin.model.draft_config import DraftConfig
from k3_plugin.serving.plan import Plan


def check_draft(plan: Plan, name: str, revision: str | None) -> None:
    target = plan.model
    folder = locate(name, revision, target.download_dir, target.token)
    draft = DraftConfig.from_dict(read_json(folder / "config.json"), target.config)
    draft.check_ranks(plan.host.tensor_ranks)
    check_draft_weights(folder, draft, target.config)
