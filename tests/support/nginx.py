"""Real nginx in front of a server, which it serves under the prefix /agents/."""

import subprocess
from contextlib import contextmanager

from .programs import need
from .server import reserve_port
from .waiting import wait_until

CONFIG = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} {tls};
    location /moved/ {{ return 302 /agents/; }}
    location /agents/ {{
      proxy_pass {upstream}/;
      proxy_http_version 1.1;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection upgrade;
    }}
  }}
}}
"""


@contextmanager
def nginx(folder, upstream, tls_cert=None, tls_key=None):
    """Gives its URL, without the prefix."""
    holder, port = reserve_port()
    tls = f"ssl; ssl_certificate {tls_cert}; ssl_certificate_key {tls_key}" if tls_cert else ""
    config = folder / "nginx.conf"
    config.write_text(CONFIG.format(folder=folder, port=port, upstream=upstream, tls=tls))
    with holder, subprocess.Popen([need("nginx"), "-e", "stderr", "-c", config]) as process:
        try:
            wait_until((folder / "pid").exists)
            yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        finally:
            process.terminate()
