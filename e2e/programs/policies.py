"""Judges connections by NetworkPolicies, as a network plugin that enforces them would.

Usage: policies.py OBJECTS, a JSON list of Namespaces, Pods and NetworkPolicies. Each line of the input is
`PROTOCOL SOURCE DESTINATION PORT`, and is printed with its verdict, and with each pod's name in place of its address.
"""

import ipaddress
import json
import sys
from pathlib import Path

Object = dict
objects: list[Object] = json.loads(Path(sys.argv[1]).read_text())
namespaces = {each["metadata"]["name"]: each for each in objects if each["kind"] == "Namespace"}
policies = [each for each in objects if each["kind"] == "NetworkPolicy"]
pods = {
    address["ip"]: each
    for each in objects
    if each["kind"] == "Pod" and not each["spec"].get("hostNetwork")
    for address in each["status"].get("podIPs", [])
}


def selects(selector: Object, subject: Object) -> bool:
    labels = subject["metadata"].get("labels", {})
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "Exists" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(each["key"] in labels for each in expressions)


def is_peer(peer: Object, home: str, address: str) -> bool:
    if block := peer.get("ipBlock"):
        inside = [ipaddress.ip_address(address) in ipaddress.ip_network(each) for each in [block["cidr"], *block.get("except", [])]]
        return inside[0] and not any(inside[1:])
    if address not in pods:
        return False
    namespace = pods[address]["metadata"]["namespace"]
    is_near = selects(peer["namespaceSelector"], namespaces[namespace]) if "namespaceSelector" in peer else namespace == home
    return is_near and selects(peer.get("podSelector", {}), pods[address])


def admits(direction: str, own: str, other: str, protocol: str, port: int) -> bool:
    if own not in pods:
        return True
    home = pods[own]["metadata"]["namespace"]
    specs = [each["spec"] for each in policies if each["metadata"]["namespace"] == home]
    specs = [spec for spec in specs if direction in spec["policyTypes"] and selects(spec["podSelector"], pods[own])]
    peers = "from" if direction == "Ingress" else "to"
    return not specs or any(
        (peers not in rule or any(is_peer(peer, home, other) for peer in rule[peers]))
        and ("ports" not in rule or {"port": port, "protocol": protocol} in rule["ports"])
        for spec in specs
        for rule in spec.get(direction.lower(), [])
    )


def name(address: str) -> str:
    return "{namespace}/{name}".format(**pods[address]["metadata"]) if address in pods else address


for protocol, source, destination, port in map(str.split, sys.stdin):
    way = (protocol.upper(), int(port))
    is_allowed = admits("Egress", source, destination, *way) and admits("Ingress", destination, source, *way)
    print("allowed" if is_allowed else "denied", protocol, name(source), name(destination), port)
