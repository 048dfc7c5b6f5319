from tests.vllm.platforms import InterpretedGpuPlatform


class OwnK3Platform(InterpretedGpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.Worker"

    @classmethod
    def has_device_capability(cls, capability, device_id=0):
        return capability == 89  # enough for fp8 pages, and for no kernel that needs a real GPU

    @classmethod
    def get_device_name(cls, device_id=0):
        return "Triton's interpreter"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *args, **kwargs):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
