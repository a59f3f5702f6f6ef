"""The routes that the clients of OpenAI, Cohere and others speak, translated for a handler."""
