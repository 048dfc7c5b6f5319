"""Makes vLLM's server log each prompt's token ids, as SGLang's can. Name it to `--middleware`."""

from vllm.v1.engine.async_llm import AsyncLLM


class PromptLog:
    def __init__(self, app):
        self.app, generate = app, AsyncLLM.generate

        def log_and_generate(engine, prompt, *args, **kwargs):
            print(f"input_ids={prompt.get('prompt_token_ids')}", flush=True)
            return generate(engine, prompt, *args, **kwargs)

        AsyncLLM.generate = log_and_generate

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)
