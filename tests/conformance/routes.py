"""Says what the request sweep does with each route of each host."""

from tests.hosts.chat import user

HELLO = user("Hello")
# A raw prompt whose reply ends by itself, should a request lift the limit on its length.
PROMPT = (
    '<|open|>message role="user"<|sep|>Hello<|close|>message<|sep|><|end_of_msg|>'
    '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
)
SESSION = "sweep"
SCORE = {"query": "Hello", "items": [" there", " you"], "label_token_ids": [5, 6]}
YES_OR_NO = {"type": "noul", "instructions": "Is it a greeting?"}

# A request for each route that clients use. The sweep changes its fields.
BOTH = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/responses/{response_id}/cancel": {},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/systemone": {"state": "Hello", "questions": {"a": YES_OR_NO}},
    "/invocations": {"messages": HELLO, "max_tokens": 2},
}
CLIENT_ROUTES = {
    "vllm": BOTH
    | {
        "/v1/chat/completions/batch": {"messages": [HELLO, HELLO], "max_tokens": 2},
        "/v1/decisions": {
            "input": "Hello",
            "questions": [{"type": "predicate", "instructions": "Is it a greeting?"}],
        },
        "/generative_scoring": SCORE,
        "/tokenize": {"prompt": "Hello"},
        "/detokenize": {"tokens": [5, 6]},
        "/ping": {},
    },
    "sglang": BOTH
    | {
        "/open_session": {"capacity_of_str_len": 1000, "session_id": SESSION},
        "/generate": {"text": PROMPT, "sampling_params": {"max_new_tokens": 2}},
        "/close_session": {"session_id": SESSION},
        "/abort_request": {"rid": "unknown"},
        "/vertex_generate": {
            "instances": [{"text": PROMPT}],
            "parameters": {"sampling_params": {"max_new_tokens": 2}},
        },
        "/api/chat": {"messages": HELLO, "options": {"num_predict": 2}},
        "/api/generate": {"prompt": PROMPT, "options": {"num_predict": 2}},
        "/api/show": {},
        "/v1/decisions": {
            "input": "Hello",
            "questions": [{"id": "a", "type": "yes_no", "question": "Is it a greeting?"}],
        },
        "/v1/score": SCORE,
        "/v1/tokenize": {"prompt": "Hello"},
        "/v1/detokenize": {"tokens": [5, 6]},
        "/parse_function_call": {"text": "Hello", "tool_call_parser": "kimi_k3"},
        "/separate_reasoning": {"text": "Hello", "reasoning_parser": "kimi_k3"},
        # K3 has no head for these.
        "/encode": {"text": "Hello"},
        "/classify": {"text": "Hello"},
        "/v1/classify": {"input": "Hello"},
        "/v1/embeddings": {"input": "Hello"},
        "/v2/embed": {"texts": ["Hello"], "input_type": "search_query"},
        "/v1/rerank": {"query": "Hello", "documents": ["Hi"]},
        "/v1/audio/transcriptions": {},
    },
}


# These manage the server: they pause it, change its weights, write files or call other machines.
# The sweep leaves them alone. Any other route that takes only GET is fetched.
OPERATOR_ROUTES = {
    "vllm": """
        /abort_requests /collective_rpc /finish_weight_update /init_weight_transfer_engine
        /is_scaling_elastic_ep /pause /release_kv_cache_memory /reset_encoder_cache /reset_mm_cache
        /reset_prefix_cache /resume /scale_elastic_ep /server_info /shutdown_weight_transfer_engine
        /sleep /start_draft_weight_update /start_weight_update /update_weight_version
        /update_weights /wake_up /weight_checker
    """,
    "sglang": """
        /add_external_corpus /begin_weight_update /checkpoint/prepare /checkpoint/restore
        /checkpoint/status /configure_logging /continue_generation /destroy_weights_update_group
        /dump_expert_distribution_record /end_weight_update /flush_cache /freeze_gc
        /get_weights_by_name /hicache/storage-backend /hicache/storage-backend/clear
        /init_weights_send_group_for_remote_instance /init_weights_update_group /load_lora_adapter
        /load_lora_adapter_from_tensors /pause_generation /pd_role_switch /plugin_weight_update
        /release_memory_occupation /remove_external_corpus /resume_memory_occupation
        /scale_elastic_ep /send_weights_to_remote_instance /set_internal_state /set_trace_level
        /slow_down /start_expert_distribution_record /start_profile
        /stop_expert_distribution_record /stop_profile /unified-cache/external-linker
        /unload_lora_adapter /update_weight_version /update_weights_from_disk
        /update_weights_from_distributed /update_weights_from_ipc /update_weights_from_tensor
        /weights_checker
    """,
}
