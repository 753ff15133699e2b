"""Tools as people write them."""

import trueact
from trueact import services, verified


def stripe_client(url, token, **options):
    import stripe

    stripe.enable_telemetry = False
    return stripe.StripeClient(token, base_addresses={"api": url}, **options)


def sqs_client(url):
    import boto3

    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
    return boto3.client("sqs", endpoint_url=url, region_name="us-east-1", **keys)


def refund(url, token, where):
    return stripe_client(url, token).v1.refunds.create({"charge": where}).id


def open_issue(url, token, where):
    import requests

    headers = {"Authorization": f"token {token}"}
    response = requests.post(f"{url}{where}/issues", json={"title": "Late"}, headers=headers)
    response.raise_for_status()
    return response.json()["number"]


def tell(url, token, where):
    from slack_sdk import WebClient

    return WebClient(token, f"{url}/api/").chat_postMessage(channel=where, text="Late")["ts"]


def enqueue(url, token, where):
    import uuid

    own = {"MessageGroupId": "orders", "MessageDeduplicationId": str(uuid.uuid4())}
    return sqs_client(url).send_message(QueueUrl=where, MessageBody="Late", **own)["MessageId"]


def tool_for(service, url, token, /, **options):
    body, policy = {
        "stripe": (refund, lambda: services.stripe(url, **options)),
        "gitea": (open_issue, lambda: services.gitea(url, **options)),
        "slack": (tell, lambda: services.slack(f"{url}/api", **options)),
        "sqs": (enqueue, services.sqs_fifo),
    }[service]

    @verified(policy(), settle=0.05, name=service)
    def act(where):
        return body(url, token, where)

    act.trueact_id = "the only one"
    return act


def call(tool, where):
    with trueact.run("the same run"):
        return tool(where)
