"""Takes a scripted kernel from failure to pass through a running `kgen-guard serve`: python http_client.py [URL]"""

import json
import os
import sys
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from scripted import CORRECT, OVERFLOWING

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8712"
headers = {"Content-Type": "application/json"}
if token := os.environ.get("KGEN_GUARD_TOKEN"):
    headers["Authorization"] = f"Bearer {token}"


def verify(source):
    request = Request(f"{url}/verify", json.dumps({"op": "softmax", "source": source}).encode(), headers)
    while True:
        try:
            with urlopen(request) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code != 429:
                sys.exit(f"{error.code}: {json.load(error)['detail']}")
            time.sleep(int(error.headers["Retry-After"]))


for kernel in (OVERFLOWING, CORRECT):
    answer = verify(kernel)
    print(f"{answer['verdict']}: {answer['feedback']}\n")
