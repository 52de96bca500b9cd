"""Certificates, as the variables that name them."""

import datetime

import trustme


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder, self._ca, self._issued = folder, trustme.CA(), 0
        self._ca.cert_pem.write_to_path(folder / "ca.pem")
        self.trusted = {"PSRPC_TLS_CA": str(folder / "ca.pem")}

    def issue(self, name="127.0.0.1", expired=False, common_name=None):
        self._issued += 1
        end = datetime.datetime(2020, 1, 1) if expired else None
        leaf = self._ca.issue_cert(name, not_after=end, common_name=common_name)
        certificate, key = (self._folder / f"{self._issued}.{kind}" for kind in ("pem", "key"))
        leaf.cert_chain_pems[0].write_to_path(certificate)
        leaf.private_key_pem.write_to_path(key)
        return {"PSRPC_TLS_CERT": str(certificate), "PSRPC_TLS_KEY": str(key)}
