"""Publishing messages to whoever is subscribed at that moment."""
