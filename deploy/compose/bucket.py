"""Makes the Compose cluster's bucket, with whatever an earlier release kept in MinIO.

Every role waits for this, so none starts with a database whose artifacts are not there.
"""

import contextlib
import os
import sys
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError

BUCKET, COPIED = "sublet", "copied-from-minio"  # the second is a key outside the cluster's prefix


def main(minio_volume: str, minio_url: str) -> None:
    config = Config(retries={"mode": "standard"})
    s3 = boto3.client("s3", endpoint_url=os.environ["SUBLET_S3_ENDPOINT"], config=config)
    with contextlib.suppress(
        s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou
    ):
        s3.create_bucket(Bucket=BUCKET)
    # SeaweedFS makes its first volume now. Parts that came together would race to, and some fail.
    s3.put_object(Bucket=BUCKET, Key="started", Body=b"1")
    is_copied = s3.list_objects_v2(Bucket=BUCKET, Prefix=COPIED).get("Contents")
    if is_copied or not Path(minio_volume, BUCKET).exists():
        return
    minio = boto3.client("s3", endpoint_url=minio_url, config=config)
    try:
        for page in minio.get_paginator("list_objects_v2").paginate(Bucket=BUCKET):
            for key in (listed["Key"] for listed in page.get("Contents", ())):
                s3.upload_fileobj(minio.get_object(Bucket=BUCKET, Key=key)["Body"], BUCKET, key)
    except BotoCoreError as error:
        sys.exit(
            f"This cluster's files are in MinIO's volume, and copying them failed: {error}\n"
            "Start it once with `docker compose --profile from-minio up -d`."
        )
    s3.put_object(Bucket=BUCKET, Key=COPIED)


if __name__ == "__main__":
    main(*sys.argv[1:])
