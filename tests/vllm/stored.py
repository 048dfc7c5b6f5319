from k3_plugin.cache.admin.explain import explain
from k3_plugin.serving.cache_identity import describe_checkpoint
from tests.cache.servers import wait_for
from tests.cache.world import Node


def wait_until_stored(model, folder, prompt):
    """Returns once the folder has the snapshot at the prompt's end, from an engine in fp32."""
    end = (len(prompt) - 1) // 64 * 64
    with Node(folder, *describe_checkpoint(model, folder, "float32")) as node:
        wait_for(lambda: explain(node.store, prompt).restored_tokens == end, "a write")
