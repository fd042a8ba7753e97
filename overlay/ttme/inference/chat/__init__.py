"""The chat API client, for any OpenAI-compatible server, which applies the chat template itself."""
