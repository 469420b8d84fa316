apiVersion: v2
name: sublet
description: A serverless, multi-tenant platform for fine-tuned language models
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
