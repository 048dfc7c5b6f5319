"""Someone else's KV connector, which moves nothing, for ours to run beside."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


class OtherConnector(KVConnectorBase_V1, SupportsHMA):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_save = _nothing
    wait_for_layer_load = save_kv_layer = _nothing
