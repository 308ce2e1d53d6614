"""The built-in drafters. Each follows the protocol in decoding/drafter.py."""
