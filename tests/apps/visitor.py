"""A visitor who speaks to the app, on a loopback port, as a browser does."""

from contextlib import contextmanager

import requests
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect


def uploaded_bytes(port):
    with requests.Session() as http:
        http.trust_env = False
        lines = http.get(f"http://localhost:{port}/_stcore/metrics").text.splitlines()
    return sum(int(line.split()[-1]) for line in lines if "UploadedFileManager" in line)


@contextmanager
def visiting(port):
    with requests.Session() as http:
        http.trust_env = False
        token = http.get(f"http://localhost:{port}/_stcore/health").cookies["_streamlit_xsrf"]
        http.headers["X-Xsrftoken"] = token
        address = f"ws://localhost:{port}/_stcore/stream"
        with connect(address, proxy=None, max_size=None) as stream:
            yield Visitor(f"http://localhost:{port}", http, stream)


class Visitor:
    def __init__(self, address, http, stream):
        self._address, self._http, self._stream = address, http, stream

    def open(self, request=None):
        """Runs the script, and returns all the HTML that it drew."""
        request = request or BackMsg()
        request.rerun_script.SetInParent()
        self._stream.send(request.SerializeToString())
        drawn = []
        while not (message := self._receive()).HasField("script_finished"):
            element = message.delta.new_element
            assert not element.HasField("exception"), element.exception.message
            if message.HasField("new_session"):
                self.session = message.new_session
            if element.HasField("file_uploader"):
                self._uploader = element.file_uploader.id
            drawn.append(element.html.body)
        return "".join(drawn)

    def upload(self, name, content):
        request = BackMsg()
        request.file_urls_request.session_id = self.session.initialize.session_id
        request.file_urls_request.file_names.append(name)
        self._stream.send(request.SerializeToString())
        while not (message := self._receive()).HasField("file_urls_response"):
            pass
        (urls,) = message.file_urls_response.file_urls
        files = {"file": (name, content)}
        self._http.put(self._address + urls.upload_url, files=files).raise_for_status()
        request = BackMsg()
        widget = request.rerun_script.widget_states.widgets.add(id=self._uploader)
        widget.file_uploader_state_value.uploaded_file_info.add(file_id=urls.file_id, name=name)
        return self.open(request)

    def _receive(self):
        return ForwardMsg.FromString(self._stream.recv(timeout=120))
