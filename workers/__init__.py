"""What runs beside an environment: templates, workers and adapters. Nothing here is public.

`boot.py` loads this package under another name, so imports inside it are relative.
"""
