"""Sends random chats through vLLM's real scheduler, its block managers and our connector.

No model runs. `worker.py` marks each row and state with the prefix that it stands for, so any block
that is read, restored or saved can be checked. That reaches what a CPU engine cannot run, such as
speculation with async scheduling.
"""
