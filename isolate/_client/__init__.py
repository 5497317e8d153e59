"""The clients: one core written as coroutines, and a blocking and an asyncio way to run them."""
