"""A CPU peer (`experts.device`) with a planted fault, which the environment's PEER_FAULT turns on."""

from dataclasses import replace

_LINE = "regions.base[LINK] = link;"
_FAULTS = """
const std::string fault = getenv("PEER_FAULT") ? getenv("PEER_FAULT") : "";
if (fault == "fails" && batch.token_count >= 5) throw std::runtime_error("it is gone");
while (fault == "stalls" && batch.token_count >= 5) std::this_thread::sleep_for(std::chrono::seconds(1));
if (fault != "ignores the link") regions.base[LINK] = link;
"""


def with_faulty_peer(project):
    """The faults `fails` and `stalls` strike only a pass of five tokens or more."""
    (peer, own), path = project.peer, "cpu/backend.cpp"
    assert _LINE in own.files[path]
    faulty = replace(own, files=own.files | {path: own.files[path].replace(_LINE, _FAULTS)})
    return replace(project, peer=(peer, faulty))
