"""A toy K3 that really answers: its text, its training, and questions that it has not seen."""

from pathlib import Path

MODEL = Path(__file__).parent / "model"
DRAFT = Path(__file__).parent / "draft"
