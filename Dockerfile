FROM python:3.15-slim AS build
WORKDIR /src
RUN python -m venv /opt/turnledger
COPY requirements.lock .
RUN /opt/turnledger/bin/pip install --no-cache-dir -r requirements.lock
COPY . .
RUN /opt/turnledger/bin/pip install --no-cache-dir --no-deps .

FROM python:3.15-slim
COPY --from=build /opt/turnledger /opt/turnledger
ENV PATH=/opt/turnledger/bin:$PATH
RUN useradd --system --create-home turnledger
USER turnledger
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["turnledger"]
CMD ["serve", "--host", "0.0.0.0"]
