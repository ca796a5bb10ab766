"""`uv pip install` into this Python's environment, from the places that pip is configured to install from.

uv takes a tenth of pip's time, but reads none of pip's settings. usage: python .ci/install.py REQUIREMENT...
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

# From pip's name for a setting to the variable that tells uv the same.
VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "constraint": "UV_CONSTRAINT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "index-url": "UV_INDEX_URL",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}
SECTIONS = ("global", "install", ":env:")  # a later one overrides an earlier one
TRUE_VALUES = ("1", "on", "true", "yes")


def read_pip_settings() -> dict[str, str]:
    """Return the settings that `pip install` takes from its files and from the environment."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = {}
    for section in SECTIONS:
        for line in listing.splitlines():
            key, _, quoted_value = line.partition("=")
            if key.startswith(f"{section}."):
                settings[key.removeprefix(f"{section}.")] = ast.literal_eval(quoted_value)
    return settings


def main() -> None:
    settings = read_pip_settings()
    environment = dict(os.environ)
    for name, variable in VARIABLES.items():
        if name in settings:
            environment.setdefault(variable, " ".join(settings[name].split()))

    # As pip does, take the best version that any index has.
    options = ["--quiet", f"--python={sys.executable}", "--index-strategy=unsafe-best-match"]
    for place in settings.get("find-links", "").split():
        options.append(f"--find-links={place}")
    if settings.get("no-index", "").lower() in TRUE_VALUES:
        options.append("--no-index")

    uv = Path(sys.executable).with_name("uv")
    os.execve(uv, [uv, "pip", "install", *options, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
