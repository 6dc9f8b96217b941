"""Writes at a steady rate, each time on a new connection, with the kubeconfig as it then is. Prints a line for each answer.

Usage: client.py KUBECONFIG WRITES_PER_SECOND
"""

import base64
import functools
import http.client
import itertools
import json
import re
import ssl
import sys
import tempfile
import threading
import time
from pathlib import Path


@functools.lru_cache(maxsize=1)
def connection_settings(kubeconfig: str) -> tuple[str, ssl.SSLContext]:
    fields = dict(re.findall(r'([a-z-]+): "?([^\s"]+)', kubeconfig))
    authority, certificate, key = (
        base64.b64decode(fields[f"{name}-data"]) for name in ("certificate-authority", "client-certificate", "client-key")
    )
    context = ssl.create_default_context(cadata=authority.decode())
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(certificate + key)
        context.load_cert_chain(file.name)
    return fields["server"].removeprefix("https://"), context


def post(name: str) -> str:
    server, context = connection_settings(Path(sys.argv[1]).read_text())
    for _ in range(10):
        connection = http.client.HTTPSConnection(server, context=context, timeout=30)
        body = json.dumps({"metadata": {"name": name}})
        connection.request("POST", "/api/v1/namespaces/default/configmaps", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer, pause = response.read(), response.getheader("Retry-After")
        connection.close()
        # The one retry that client-go makes of a POST.
        if not pause or not (response.status == 429 or response.status >= 500):
            break
        time.sleep(int(pause))
    return "ok" if response.status == 201 else f"{response.status} {answer.decode().strip()}"


def write(name: str) -> None:
    try:
        outcome = post(name)
    except (OSError, http.client.HTTPException) as error:
        outcome = repr(error)
    sys.stdout.write(f"{time.time():.2f} {name} {outcome}\n")
    sys.stdout.flush()


started = time.time()
for number in itertools.count():
    time.sleep(max(0, started + number / int(sys.argv[2]) - time.time()))
    threading.Thread(target=write, args=(f"written-{started:.0f}-{number}",), daemon=True).start()
