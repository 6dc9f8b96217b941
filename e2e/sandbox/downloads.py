"""Serves the current directory. A registry differs from a file server only in the type of its manifests."""

import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path: str) -> str:
        return "application/vnd.oci.image.manifest.v1+json" if "/manifests/" in path else "application/octet-stream"


ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
