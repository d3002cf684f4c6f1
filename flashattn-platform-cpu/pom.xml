<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>org.flashattn</groupId>
    <artifactId>flashattn-parent</artifactId>
    <version>0.1.0-SNAPSHOT</version>
  </parent>

  <artifactId>flashattn-platform-cpu</artifactId>

  <name>flashattn platform, CPU only</name>
  <description>The Java API with the native libraries of the CPU back end, for every system</description>

  <properties>
    <classifier.linux-x86_64>linux-x86_64</classifier.linux-x86_64>
    <classifier.linux-arm64>linux-arm64</classifier.linux-arm64>
    <classifier.windows-x86_64>windows-x86_64</classifier.windows-x86_64>
    <classifier.macosx-arm64>macosx-arm64</classifier.macosx-arm64>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.linux-x86_64}</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.linux-arm64}</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.windows-x86_64}</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.macosx-arm64}</classifier>
    </dependency>
    <!-- These let a program allocate a JavaCPP Pointer before its first call of flashattn. -->
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>${javacpp.version}</version>
      <classifier>${classifier.linux-x86_64}</classifier>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>${javacpp.version}</version>
      <classifier>${classifier.linux-arm64}</classifier>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>${javacpp.version}</version>
      <classifier>${classifier.windows-x86_64}</classifier>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>${javacpp.version}</version>
      <classifier>${classifier.macosx-arm64}</classifier>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <!-- The descriptor is compiled against jars, which earlier phases do not make. -->
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <executions>
          <execution>
            <id>default-compile</id>
            <phase>prepare-package</phase>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- A profile cannot remove a dependency, so the other systems' become this system's. -->
    <profile>
      <id>one-platform</id>
      <activation>
        <property>
          <name>javacpp.platform</name>
        </property>
      </activation>
      <properties>
        <classifier.linux-x86_64>${javacpp.platform}</classifier.linux-x86_64>
        <classifier.linux-arm64>${javacpp.platform}</classifier.linux-arm64>
        <classifier.windows-x86_64>${javacpp.platform}</classifier.windows-x86_64>
        <classifier.macosx-arm64>${javacpp.platform}</classifier.macosx-arm64>
      </properties>
    </profile>
  </profiles>
</project>
