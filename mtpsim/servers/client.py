"""HTTP to one address and no other: no proxy is used, and no redirect is followed."""

import json
import os
import re
import ssl
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx
from httpx_sse import EventSource
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from mtpsim.errors import MtpsimError, first_line

WAITS = (0.5, 2, 8, 20)  # seconds before each further attempt
LONGEST_REPLY = 2**26
LONGEST_ERROR = 2**12
ADDRESS = re.compile(r"\w+://.*|([\w.-]+|\[[0-9a-fA-F:]+\]):\d+(/.*)?")  # a path has neither a scheme nor a port
NOT_BEGUN = (429, 503)  # the server turned the request away before it read it

Fields = dict[str, Any]


class RefusedError(MtpsimError):
    """The server answered, and would answer the same again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class PassingError(Exception):
    """A fault that the next attempt may not meet."""

    def __init__(self, cause: str, was_begun: bool = True) -> None:
        super().__init__(cause)
        self.was_begun = was_begun  # the model may have read the prompt


class Client:
    def __init__(self, address: str, key_variable: str, timeout: float) -> None:
        self.address = _root_of(address, key_variable)
        self._key_variable = key_variable
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise MtpsimError(f"${key_variable} holds characters that no key has; correct it")
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        # Each request has a connection of its own. In a shared pool, threads close each other's connections, and a
        # server may close an idle one just as it is used again. Both would count as the server's faults.
        self._connect = partial(
            httpx.Client,
            base_url=self.address,
            headers=headers,
            timeout=timeout,
            trust_env=False,
            verify=ssl.create_default_context(),
        )

    @contextmanager
    def retrying(self, retries: int | None = None) -> Iterator[Retrying]:
        """Call what this yields with a function that makes one attempt."""
        waits = WAITS[:retries]
        try:
            yield Retrying(
                retry=retry_if_exception_type(PassingError),
                stop=stop_after_attempt(len(waits) + 1),
                wait=wait_chain(*map(wait_fixed, waits)),
                reraise=True,
            )
        except PassingError as error:
            raise MtpsimError(
                f"{self.address} gave no whole answer in {len(waits) + 1} attempts ({error}); check the server"
            ) from error

    def page(self, path: str, method: str = "GET", **query: str) -> str:
        def attempt() -> str:
            with self._response(method, path, query=query) as response:
                return _start_of(response, LONGEST_REPLY)

        with self.retrying(1) as retry:
            return retry(attempt)

    def json_page(self, path: str, **query: str) -> Any:
        """None if the server has no such page, or keeps it from us."""
        with suppress(RefusedError, ValueError, RecursionError):
            return json.loads(self.page(path, **query))
        return None

    def objects(self, path: str, body: Fields) -> Generator[Fields, None, None]:
        """Post once, and yield the reply's objects as they come."""
        with self._response("POST", path, json.dumps(body)) as response:
            if "text/event-stream" in response.headers.get("Content-Type", ""):
                texts = (event.data for event in EventSource(response).iter_sse())
            else:
                texts = (text for text in [_start_of(response, LONGEST_REPLY)])
            for text in texts:
                if response.num_bytes_downloaded > LONGEST_REPLY:
                    raise MtpsimError(f"{self.address} sends a reply of over {LONGEST_REPLY >> 20} MiB; check it")
                if text.strip() not in ("", "[DONE]"):
                    yield self._object(text)

    def _object(self, text: str) -> Fields:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if isinstance(value, dict) and not value.get("error"):
                return value
        raise PassingError(f"the reply broke off with {self._quoted(text)}")

    @contextmanager
    def _response(
        self, method: str, path: str, content: str | None = None, query: dict[str, str] | None = None
    ) -> Iterator[httpx.Response]:
        try:
            with self._connect() as http, http.stream(method, path, content=content, params=query or None) as response:
                if response.status_code != 200:
                    raise self._error_for(response, path)
                yield response
        except httpx.RequestError as error:
            never_connected = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise PassingError(self._quoted(first_line(error)), was_begun=not never_connected) from None

    def _error_for(self, response: httpx.Response, path: str) -> Exception:
        status = response.status_code
        if status in (401, 403):
            return RefusedError(
                f"{self.address} refuses {path} with status {status}; put its key in ${self._key_variable}", status
            )
        cause = f"status {status}: {self._quoted(_start_of(response, LONGEST_ERROR))}"
        if status == 501 or (status < 500 and status not in (408, 429)):
            return RefusedError(f"{self.address} answers with {cause}; correct that", status)
        return PassingError(cause, was_begun=status not in NOT_BEGUN)

    def _quoted(self, text: str) -> str:
        """A server may echo the key, escaped as in JSON, a URL or HTML."""
        if self._key:
            text = re.sub("".join(map(_spellings, self._key)), "***", text[:LONGEST_ERROR], flags=re.IGNORECASE)
        return text.strip()[:200]


def _spellings(character: str) -> str:
    code = f"{ord(character):02x}"
    entity = "" if character.isalnum() else r"|&#?\w+;"
    return rf"(?:\\{{0,7}}(?:{re.escape(character)}|\\u00{code})|%(?:25)?{code}{entity})"


def _start_of(response: httpx.Response, most: int) -> str:
    data = bytearray()
    for piece in response.iter_bytes():
        data += piece
        if len(data) > most:
            break
    return data.decode(errors="replace")


def _root_of(address: str, key_variable: str) -> str:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(address if "://" in address else f"http://{address}")
        is_plain = url.scheme in ("http", "https") and url.host and not url.userinfo and not url.query
        if ADDRESS.fullmatch(address) and is_plain and (url.port or 0) < 2**16:
            return f"{url.scheme}://{url.netloc.decode()}{url.path.rstrip('/').removesuffix('/v1')}"
    raise MtpsimError(f"a server's address must be like http://localhost:8000, with any key in ${key_variable}")
