"""Making a certificate for one run of one server."""

from __future__ import annotations

import datetime
import ipaddress

from yolo_data.service.access import Certificate
from yolo_data.support.imports import import_extra

_CLOCK_SKEW = datetime.timedelta(days=1)
_LIFETIME = datetime.timedelta(days=3650)  # Its key is never stored, so it ends with the server.


def self_signed_certificate(host: str) -> Certificate:
    """A client must be given its `chain` as the one root to trust."""
    x509 = import_extra("cryptography.x509", "ray")
    hashes, serialization, curves = (
        import_extra(f"cryptography.hazmat.primitives.{name}", "ray")
        for name in ("hashes", "serialization", "asymmetric.ec")
    )
    try:
        host_name = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        host_name = x509.DNSName(host)
    key = curves.generate_private_key(curves.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "yolo_data")])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([host_name]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Certificate(certificate.public_bytes(pem), private_key)
