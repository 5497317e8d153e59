"""The low layers, shared by clients, the broker and workers: messages, values, journals, the kernel."""
