"""moto as STS, with its checks of signatures and trust on, and a stand-in for the EC2 metadata service.

Both keep their request logs and injected faults by the caller's address, so that tests can share them.
"""

import collections
import datetime
import io
import json
import logging
import re
import secrets
import threading
import time
import urllib.parse

from moto.iam import access_control
from moto.iam.models import iam_backends
from moto.moto_server.werkzeug_app import create_backend_app
from moto.sts.models import sts_backends
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

ACCOUNT, REGION, INSTANCE = "123456789012", "eu-west-2", "i-0123456789abcdef0"
NODE_ROLE = f"arn:aws:iam::{ACCOUNT}:role/node"
# moto compares a trust policy with the caller's session, where AWS would take the role.
NODE_SESSION = f"arn:aws:sts::{ACCOUNT}:assumed-role/node/{INSTANCE}"
TIME = "%Y-%m-%dT%H:%M:%SZ"

# moto lets a request with no external ID pass a condition on it, where AWS does not.
condition_values = access_control.format_incoming_conditional_values
access_control.format_incoming_conditional_values = lambda form: {"sts:ExternalId": "", **condition_values(form)}

iam, sts = iam_backends[ACCOUNT]["aws"], sts_backends[ACCOUNT]["aws"]
moto, moto_lock = create_backend_app("sts"), threading.Lock()
conditions = collections.defaultdict(dict)
sts_calls, metadata_requests, tokens = (collections.defaultdict(list) for _ in range(3))


def policy(**statement):
    allow = {"Effect": "Allow", "Action": "sts:AssumeRole", **statement}
    return json.dumps({"Version": "2012-10-17", "Statement": [allow]})


def put_role(name, trusts_node, external_id=None, trusted_session=NODE_SESSION):
    statement = {"Principal": {"AWS": [trusted_session] if trusts_node else [f"{NODE_ROLE}-other"]}}
    if external_id:
        statement["Condition"] = {"StringEquals": {"sts:ExternalId": external_id}}
    known = [role for role in iam.roles.values() if role.name == name]
    role = known[0] if known else iam.create_role(name, policy(**statement), "/", None, "", [], "3600")
    role.assume_role_policy_document = policy(**statement)


def put_role_behind_hub(name, hub):
    put_role(hub, trusts_node=True)
    iam.put_role_policy(hub, "assume", policy(Resource="*"))
    put_role(name, True, trusted_session=f"arn:aws:sts::{ACCOUNT}:assumed-role/{hub}/nodegate-iam-server")


def instance_keys(role):
    put_role(role, trusts_node=False)
    keys = sts.assume_role(REGION, INSTANCE, f"arn:aws:iam::{ACCOUNT}:role/{role}", None, 21600, None)
    return json.dumps({
        "Code": "Success",
        "Type": "AWS-HMAC",
        "AccessKeyId": keys.access_key_id,
        "SecretAccessKey": keys.secret_access_key,
        "Token": keys.session_token,
        "LastUpdated": time.strftime(TIME, time.gmtime()),
        "Expiration": keys.expiration.strftime(TIME),
    })


METADATA = {
    "meta-data/instance-id": INSTANCE,
    "meta-data/placement/region": REGION,
    "meta-data/placement/availability-zone": REGION + "a",
    "meta-data/iam/info": json.dumps({"InstanceProfileArn": f"arn:aws:iam::{ACCOUNT}:instance-profile/k8s/node"}),
    "meta-data/iam/security-credentials": "node",
    "meta-data/iam/security-credentials/node": instance_keys("node"),
    "meta-data/identity-credentials/ec2/security-credentials/ec2-instance": "secret instance keys",
    "dynamic/instance-identity/document": json.dumps({"region": REGION}),
    "dynamic/instance-identity/pkcs7": "secret signature",
    "user-data": "secret boot script",
}
iam.put_role_policy("node", "assume", policy(Resource="*"))
# A role with no permissions at all.
WORKER_METADATA = {
    **METADATA,
    "meta-data/iam/security-credentials": "worker",
    "meta-data/iam/security-credentials/node": None,
    "meta-data/iam/security-credentials/worker": instance_keys("worker"),
}
CONTROLS = {
    "role": put_role,
    "role-behind-hub": put_role_behind_hub,
    "set": lambda source, name, value: conditions[source].update({name: value}),
    "forget-tokens": lambda source: tokens[source].clear(),
    "sts-calls": lambda source: sts_calls[source],
    "metadata-requests": lambda source: metadata_requests[source],
    "owner": lambda key: sts.get_assumed_role_from_access_key(key).role_arn,
}


@Request.application
def metadata(request):
    source, token = request.remote_addr.removeprefix("::ffff:"), request.headers.get("X-aws-ec2-metadata-token")
    metadata_requests[source].append(f"{request.method} {request.environ['RAW_URI']}")
    mode = conditions[source].get("metadata")
    if mode == "down":
        return Response(status=503)
    if request.method == "PUT":
        if mode == "v1" or "X-Forwarded-For" in request.headers:
            return Response(status=403)
        tokens[source].append(secrets.token_hex())
        ttl = "X-aws-ec2-metadata-token-ttl-seconds"
        return Response(tokens[source][-1], headers={ttl: request.headers[ttl]})
    if (token or mode == "v2") and token not in tokens[source]:
        return Response(status=401)
    items = WORKER_METADATA if conditions[source].get("is-worker") else METADATA
    item = items.get("/".join([part for part in request.path.split("/") if part][1:]))
    return Response(item, status=200 if item else 404)


@Request.application
def front_of_sts(request):
    source, body = request.remote_addr, request.get_data()
    if request.path.startswith("/control/"):
        with moto_lock:
            return Response(json.dumps(CONTROLS[request.path.removeprefix("/control/")](*json.loads(body))))
    answer_at = time.monotonic() + conditions[source].get("latency", 0)
    region = request.headers["Authorization"].split("/")[2]
    sts_calls[source].append({**dict(urllib.parse.parse_qsl(body.decode())), "Region": region})
    while conditions[source].get("sts") == "held":
        time.sleep(0.01)
    if conditions[source].get("sts") == "down":
        return Response(status=503)
    with moto_lock:
        answer = Response.from_app(moto, {**request.environ, "wsgi.input": io.BytesIO(body)}, buffered=True)
    # moto wraps an error in <Errors>, and the real STS does not.
    answer.set_data(re.sub(b"</?Errors>", b"", answer.get_data()))
    if seconds := conditions[source].get("lifetime"):
        end = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)
        answer.set_data(re.sub("(?<=<Expiration>)[^<]*", end.strftime(TIME), answer.get_data(as_text=True)))
    time.sleep(max(0, answer_at - time.monotonic()))
    return answer


logging.getLogger("werkzeug").setLevel(logging.ERROR)
threading.Thread(target=make_server("::", 80, metadata, threaded=True).serve_forever).start()
server = make_server("0.0.0.0", 4566, front_of_sts, threaded=True)
print("serving", flush=True)
server.serve_forever()
