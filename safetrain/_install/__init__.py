"""Put safetrain in place of upstream's public names, for programs that do not import it."""
