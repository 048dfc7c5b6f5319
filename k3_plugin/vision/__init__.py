"""From an image to the rows that stand for it in a prompt: MoonViT and its projector."""
