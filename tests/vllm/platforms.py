from vllm.platforms import Platform, PlatformEnum

from k3_vllm.cpu.platform import K3CpuPlatform


class AcceleratorPlatform(Platform):
    """Someone else's working device. It is enough to configure an engine, not to run one."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "xpu"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True


class InterpretedGpuPlatform(K3CpuPlatform):
    """vLLM's GPU model runner, with Triton's interpreter in place of a GPU."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "tests.vllm.interpreted_worker.InterpretedWorker"
        super().check_and_update_config(vllm_config)
