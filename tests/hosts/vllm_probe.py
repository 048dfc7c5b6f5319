"""Makes vLLM's server log each prompt's token ids, as SGLang's can. Name it to `--middleware`."""

from vllm.v1.engine.async_llm import AsyncLLM


class PromptLog:
    """The header `log-prompts` turns it on and off."""

    def __init__(self, app):
        self.app, self.is_on = app, False
        generate = AsyncLLM.generate

        def log_and_generate(engine, prompt, *args, **kwargs):
            if self.is_on:
                print(f"input_ids={prompt['prompt_token_ids']}", flush=True)
            return generate(engine, prompt, *args, **kwargs)

        AsyncLLM.generate = log_and_generate

    async def __call__(self, scope, receive, send):
        if switch := dict(scope.get("headers", ())).get(b"log-prompts"):
            self.is_on = switch == b"True"
        await self.app(scope, receive, send)
