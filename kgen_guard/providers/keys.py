"""Decide which key goes to which server, and keep keys out of text."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kgen_guard.core.errors import UsageError

OFFICIAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
BASE_URL_KEY = "KGEN_GUARD_API_KEY"
_SECRET_NAME = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # Shorter values are placeholders such as "EMPTY", and occur in honest code.


@dataclass(frozen=True)
class Endpoint:
    """A server, and the key that it may see."""

    url: str = field(repr=False)
    key: str = field(repr=False)
    key_variable: str
    official: bool = False
    withheld_headers: tuple[str, ...] = ()
    """Headers that the SDK would fill from the environment, and that are not meant for this server."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def secrets(self) -> tuple[str, ...]:
        """Return the long parts of the URL's path, where some gateways take their token."""
        return tuple(part for part in urlsplit(self.url).path.split("/") if len(part) >= 16)


def has_key(provider: str) -> bool:
    return bool(os.environ.get(f"{provider.upper()}_API_KEY", "").strip())


def find_endpoint(provider: str, base_url: str | None, key_variable: str = BASE_URL_KEY) -> Endpoint:
    """Return the server to ask, with the key that it may see.

    A provider's key goes only to the provider, or to its URL in the environment. Others get `key_variable`'s key.
    """
    prefix, official = provider.upper(), OFFICIAL_URLS[provider]
    own_url = os.environ.get(f"{prefix}_BASE_URL", "").strip().rstrip("/") or official
    url = own_url if base_url is None else base_url.strip().rstrip("/")
    _check_url(url, f"{prefix}_BASE_URL" if base_url is None else "--base-url")
    if url in (own_url, official) and (base_url is None or url == official or has_key(provider)):
        variable = f"{prefix}_API_KEY"
        if not has_key(provider):
            raise UsageError(f"{variable} is not set: export it to use {provider} models")
        return Endpoint(url, _key(variable), variable, official=url == official)
    custom = os.environ.get(f"{prefix}_CUSTOM_HEADERS", "").split("\n")
    withheld = ("OpenAI-Organization", "OpenAI-Project", *(h.split(":")[0].strip() for h in custom if ":" in h))
    # The SDKs insist on a key, and would look for one themselves if given none.
    return Endpoint(url, _key(key_variable) or "none", key_variable, withheld_headers=withheld)


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch("[!-~]*", key):
        raise UsageError(f"{variable} holds a space or a character that no key has: copy the key again")
    return key


def _check_url(url: str, origin: str) -> None:
    """Raise UsageError if the URL is unusable. The message never repeats it, since it may hold a key."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise UsageError(f"{origin} must be an http or https URL, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(f"{origin} may hold no password and no query: put the server's key in {BASE_URL_KEY}")


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace `secrets`, and the value of every environment variable that is named like a key."""
    known = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(known.union(secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "REDACTED")
    return text
