import os

# Before the SDK is imported, here or in a child process: it uploads traces by default.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
