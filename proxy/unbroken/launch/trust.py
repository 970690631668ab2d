"""The variables that make a command trust the run's authority, beside all that it trusted before."""

import configparser
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from unbroken.agents import reading

_SYSTEMS = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Arch, Alpine
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora
    "/etc/ssl/ca-bundle.pem",  # openSUSE
    "/etc/ssl/cert.pem",  # macOS
)
_CERTIFI = "lib/python*/site-packages/certifi/cacert.pem"
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END [A-Z ]+-----")


def trusting(authority: bytes, folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Writes the bundles to `folder`. Each variable keeps what its readers would have used without it."""

    def given(*names: str) -> list[str]:
        return [environ[name] for name in names if environ.get(name)][:1]

    system, certifi = _system_roots(), _certifis_roots(environ)
    # Some clients stop reading SSL_CERT_DIR once they are given a file.
    folders = filter(None, environ.get("SSL_CERT_DIR", "").split(os.pathsep))
    openssl = [*(given("SSL_CERT_FILE") or system), *folders]
    requests = given("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE") or [*system, *openssl, *certifi]
    installers = _named_for_pip(environ) + _named_for_conda(environ)  # that variable wins over their settings
    adding = {
        "NODE_EXTRA_CA_CERTS": given("NODE_EXTRA_CA_CERTS"),
        "DENO_CERT": given("DENO_CERT"),
        "CODEX_CA_CERTIFICATE": given("CODEX_CA_CERTIFICATE", "SSL_CERT_FILE"),
    }
    replacing = {
        "SSL_CERT_FILE": openssl if given("SSL_CERT_FILE", "SSL_CERT_DIR") else [*openssl, *certifi],
        "CURL_CA_BUNDLE": given("CURL_CA_BUNDLE") or openssl,
        "REQUESTS_CA_BUNDLE": [*requests, *map(os.path.expanduser, filter(None, installers))],
        "AWS_CA_BUNDLE": given("AWS_CA_BUNDLE"),  # if unset, boto3 reads its file or the one above
    }
    bundles: dict[bytes, Path] = {}
    variables = {}
    # With no roots to keep, a variable that replaces them would leave a client with ours alone.
    for name, sources in (adding | {name: files for name, files in replacing.items() if files}).items():
        content = b"\n".join([*dict.fromkeys(_certificates_in(dict.fromkeys(sources))), authority])
        if content not in bundles:
            bundles[content] = path = folder / f"{name.lower()}.pem"
            path.write_bytes(content)
            path.chmod(0o644)  # a tool may run as another user
        variables[name] = str(bundles[content])
    return variables


def _system_roots() -> list[str]:
    if system := next(filter(os.path.isfile, _SYSTEMS), None):
        return [system]
    import ssl

    places = [ssl.get_default_verify_paths().openssl_cafile]
    if (certifi := find_spec("certifi")) and certifi.origin:
        places.append(os.path.join(os.path.dirname(certifi.origin), "cacert.pem"))
    return list(filter(os.path.isfile, places))[:1]


def _certifis_roots(environ: Mapping[str, str]) -> list[str]:
    """What requests and httpx trust in the active environment. People add their company's authority there."""
    prefixes = filter(None, map(environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    return [file for prefix in prefixes for file in glob.glob(f"{glob.escape(prefix)}/{_CERTIFI}")]


def _named_for_pip(environ: Mapping[str, str]) -> list[str | None]:
    home = reading.home(environ)
    shared = (
        "/etc/xdg",
        home / "Library/Application Support",
        environ.get("XDG_CONFIG_HOME") or home / ".config",
    )
    folders = "/etc", home / ".pip", *(Path(each, "pip") for each in shared), environ.get("VIRTUAL_ENV")
    settings = configparser.RawConfigParser()
    with suppress(configparser.Error, UnicodeError):  # pip will say what is wrong
        files = [Path(folder, "pip.conf") for folder in folders if folder]
        settings.read([*files, environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8")
    return [environ.get("PIP_CERT"), *(section.get("cert") for section in settings.values())]


def _named_for_conda(environ: Mapping[str, str]) -> list[str | None]:
    """A `key: value` line of its YAML reads as one of a `.env` file."""
    files = Path("/etc/conda/.condarc"), reading.home(environ) / ".condarc", Path(environ.get("CONDARC", ""))
    return [environ.get("CONDA_SSL_VERIFY"), reading.dotenv_in(*files).get("ssl_verify")]


def _certificates_in(sources: Iterable[str]) -> Iterator[bytes]:
    """Only the certificates, since a user's file may hold a key too."""
    for source in map(Path, sources):
        for file in source.glob("????????.[0-9]") if os.path.isdir(source) else [source]:
            with suppress(OSError):  # the client could not have read it either
                yield from _CERTIFICATE.findall(file.read_bytes())
