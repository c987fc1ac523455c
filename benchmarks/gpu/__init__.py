"""The engine on a GPU, beside eager torch and `torch.compile`. It needs only serrate's own dependencies and psutil."""
